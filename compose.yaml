# Trains PPO on HalfCheetah. docs/containers.md says how to run and change it.
x-side: &side
  init: true
  # Time for a last checkpoint.
  stop_grace_period: 60s
  environment:
    PLUGRL_API_KEY: ${PLUGRL_API_KEY:?Set PLUGRL_API_KEY to a secret of your own}
  volumes:
    - runs:/home/plugrl/runs

services:
  server:
    <<: *side
    build:
      context: .
      target: server
    command: >-
      gaussian-policy ppo --host 0.0.0.0 --port 8000
      --algo.buffer-size 8192 --algo.batch-size 256 --algo.global-steps ${STEPS:-3000000}
      --exp-name ${RUN:-cheetah}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  client:
    <<: *side
    build:
      context: .
      target: client
      args:
        EXTRAS: mujoco video
    command: >-
      mujoco-v1 --env.name HalfCheetah-v5 --num-procs 2 --num-envs 32
      --server-host server --server-port 8000 --exp-name ${RUN:-cheetah}
    depends_on: [server]

volumes:
  runs:
