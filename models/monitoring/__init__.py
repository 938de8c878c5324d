"""Monitor an outreach programme: served predictions and contacts, joined to later admissions. No 'train' extra."""
