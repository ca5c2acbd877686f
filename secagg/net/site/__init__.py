"""A site's side of a federation: the site API, uploading, and the key holder's worker."""
