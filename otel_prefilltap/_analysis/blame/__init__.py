"""Who waited for whom (`ledger`), and whether that makes a tenant noisy (`noisy`)."""
