"""Questions about the IR that every back end asks. Nothing here changes or refuses a program."""
