"""The stubs generated from proto/, and conversion to and from core's records."""
