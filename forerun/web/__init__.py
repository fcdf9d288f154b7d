"""The HTTP API and the page that `forerun serve` offers."""
