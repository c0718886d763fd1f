"""What `spanledger run` does inside the app's processes."""
