"""Other tools' results and other runs become a run folder, and a run folder becomes tables."""
