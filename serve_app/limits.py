"""Limits on request sizes, queue lengths and durations. docs/serving.md lists the resulting status codes."""

MAX_BODY_BYTES = 8_000_000
MAX_DECOMPRESSED_BYTES = 20_000_000  # of an uploaded Parquet file, workbook or USDZ archive
MAX_UPLOADS = 20_000
MAX_UPLOADED_OBJECTS = 2_000_000  # summed over all uploaded scenes

MAX_BATCH_SIZE = 32
MAX_LARGE_SCENE_QUERIES = 32  # in progress, summed over all replicas
MAX_INGRESS_REPLICAS = MAX_LARGE_SCENE_QUERIES  # each has an equal share of those queries

# Per ingress replica.
MAX_QUEUED_REQUESTS = 128  # per queue
MAX_QUEUED_LARGE_BODIES = 16
MAX_PENDING_BODIES = 1000  # partially received request bodies
MAX_PENDING_BODY_BYTES = 32 * MAX_BODY_BYTES
MAX_INGRESS_ONLY_REQUESTS = 4 * MAX_PENDING_BODIES  # being read, parsed or queued, and not yet on a model replica

SOCKET_TIMEOUT_SECONDS = 10  # for a client that stops sending or receiving
MIN_BODY_BYTES_PER_SECOND = 20_000
REQUEST_TIMEOUT_SECONDS = 60
RETRY_AFTER_SECONDS = 1
