"""HELM's run folders, schema files and runtime files, and scoring with HELM itself."""
