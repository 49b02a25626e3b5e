"""The kinds of program that a sweep can run, which `kinds` lists. A worker imports only the one that it runs."""
