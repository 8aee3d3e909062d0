"""Envs in play: vector envs, worker processes, whole episodes, actions and video."""
