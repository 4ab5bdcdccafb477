"""What the whole set shows. `conclusion.py` gathers the findings of each module here."""
