"""`leakguard run`, which guards a script that has not been edited."""
