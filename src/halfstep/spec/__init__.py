"""What a run is: its config, the model's architecture, its initial weights and its costs."""
