"""Network addresses."""

import ipaddress
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Address:
    host: str
    port: int

    def to_url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
