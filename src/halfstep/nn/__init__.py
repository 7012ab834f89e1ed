"""The layers that models are made of. Their weights start uninitialised; `models` fills them."""

__all__: list[str] = []
