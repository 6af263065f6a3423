"""The challenge server manages rounds, teams, uploads, the job queue and leaderboards."""
