"""What every part shares: files, names, the record format and the papers' facts."""
