"""The DetailedScanRefer pipeline: insert an object tag, such as `<OBJ018>`, after each mention in a description."""
