"""Trains a drafter on what `shohin draft data` has recorded."""


class UserError(Exception):
    """Something that the user can mend. It is shown as one line."""
