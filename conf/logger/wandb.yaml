backend: wandb
