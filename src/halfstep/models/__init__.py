"""One block and one decoder for every family, with their way in from and out to Hugging Face."""
