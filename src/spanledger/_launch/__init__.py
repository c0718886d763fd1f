"""What `spanledger run` does inside the app's processes, and the files through which they report to the command."""
