"""The server's processes. The first runs the step loop, and starts API servers that do all text and HTTP.

supervisor -> loop_service   <- link ->   api_server -> loop_client

No module here may import JAX: the first process configures it later, and the others never need it.
"""
