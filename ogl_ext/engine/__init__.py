"""What every job runs on: it opens or resumes a folder, runs phases, saves and shows progress."""
