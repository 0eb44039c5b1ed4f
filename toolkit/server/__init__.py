"""The HTTP server: routes, middleware and streaming. Request and response shapes are in `protocol`."""
