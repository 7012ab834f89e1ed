"""The one of flash-attn's layers that models import on its own: `rotary`."""
