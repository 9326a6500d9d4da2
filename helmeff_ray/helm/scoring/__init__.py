"""HELM's scenarios on a sweep's own targets. in_helm/ runs in HELM's environment, and the rest in the driver."""
