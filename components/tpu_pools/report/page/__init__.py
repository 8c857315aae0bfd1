"""`tpu-pools report`: a fleet's past as one HTML page. It needs the extra `plot`."""
