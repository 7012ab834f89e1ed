"""The grouped products on Hopper, fed and emptied by TMA."""
