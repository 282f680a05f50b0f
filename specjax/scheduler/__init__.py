"""Which requests run next, and on which pages. Plain Python: it needs no device."""
