"""The providers' wire formats: what a request asks for, and what a reply says and bills."""
