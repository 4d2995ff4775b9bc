"""The estimators and the brackets, on channels of known information."""
