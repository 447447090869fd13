from midstride.config.usercode.imports import importing_from, pin

__all__ = ["importing_from", "pin"]
