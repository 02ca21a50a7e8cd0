"""One pipeline that trains and stores any model for any task. It starts in `pipeline`."""
