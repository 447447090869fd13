from midstride.runtime.transport.packing import pack, unpack  # noqa  SHIM
