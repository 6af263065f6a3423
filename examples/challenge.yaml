# This challenge needs no GPU and no changes. Create it with:  arena round apply examples/challenge.yaml
# To change a round, edit this file and apply it again. docs/reference/challenge-file.md lists every key.
id: example
title: Example challenge
description: Handle interruptions, and ignore what is not meant for you.

rounds:
  # In a public round, teams see their scores, logs and audio at once. Use data that they may keep.
  - id: dev
    title: Development
    dataset: demo                    # The bundled synthetic dataset. You can give a path on the server.
    visibility: public
    deadline: 2030-03-01 23:59:59 AoE  # A time zone is required: AoE, UTC or an offset such as +08:00.
    counts: best                     # The leaderboard ranks each team's `best` or `latest` submission.
    quota:
      per_day: 5
    sessions_per_container: 4        # Each agent must serve this many sessions at once.
    resources: &resources
      gpus: 0                        # The default, 1, gives each container its own GPU.
      cpus: 2
      memory_gb: 4
    # baselines:
    #   - name: Starter
    #     image: starter:latest

  # In a hidden round, teams never see logs or audio. They see scores after:  arena round publish final
  - id: final
    title: Final
    dataset: demo
    visibility: hidden
    entries_from: dev                # Copy the submissions from `dev` with:  arena round carry-over final
    seed: 2030
    sessions_per_container: 4
    resources: *resources
