"""The runnable example: a small recommender that is killed, resumed and served."""
