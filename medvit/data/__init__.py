"""Cases from manifests, volumes from files, splits, the plan, the cache and sampling."""
