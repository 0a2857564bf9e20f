"""Settings, and the glue between MONAI's config and a task."""
