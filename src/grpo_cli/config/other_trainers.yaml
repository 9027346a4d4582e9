# The settings of TRL 1.21 and of verl (August 2026), for `grpo import`, for the error that names ours, and for
# docs/migrating.md. `trl` and `verl` map their names to their defaults; verl's lack the leading `actor_rollout_ref.`.
# An entry with a `note`, even an empty one, is a row of that page: `python scripts/migrating_table.py` prints it.
#
# `how` says what an import does with one of the names:
#   copy       gives its value to the first key in `ours`. Of several names the first that is given wins
#   convert    leaves it to importing/verl.py or trl.py. One that they do not read has no effect in their run either
#   by_hand    lists it as not carried over, with `ours` as the advice
#   machinery  lists its name among those that do not change what is learnt
equivalents:
  - {ours: run.dir, how: copy, trl: {output_dir: null}, verl: {trainer.default_local_dir: null}, note: ""}
  - {ours: seed, how: copy, trl: {seed: 42}, verl: {data.seed: null}}
  - {ours: "run.dir: the same command resumes", how: by_hand,
    trl: {resume_from_checkpoint: null}, verl: {trainer.resume_from_path: null}}
  - {ours: "run.dir: the same command resumes", how: machinery, verl: {trainer.resume_mode: auto}}
  - {ours: "data.seed for the held-out split, and seed for the order", how: machinery, trl: {data_seed: null}}

  - {ours: model.name, how: copy, trl: {model_name_or_path: "???"}, verl: {model.path: "???"}}
  - {ours: "model.name, which brings its tokenizer", how: by_hand,
    trl: {tokenizer_name_or_path: null}, verl: {model.tokenizer_path: null, data.tokenizer: null}}
  - {ours: "model.name, which brings its tokenizer", how: machinery, trl: {processing_class: null}}
  - {ours: model.adapter, how: copy, verl: {model.lora_adapter_path: null}}
  - {ours: model.revision, how: copy, trl: {model_revision: null}}
  - {ours: model.trust_remote_code, how: copy,
    trl: {trust_remote_code: false}, verl: {model.trust_remote_code: false, data.trust_remote_code: false}}
  - {ours: model.dtype, how: convert, trl: {dtype: null, torch_dtype: null}}
  - {ours: model.dtype, how: machinery, trl: {bf16: null}, verl: {actor.fsdp_config.model_dtype: fp32}}
  - {ours: "model.dtype, model.revision and model.trust_remote_code", how: by_hand, trl: {model_init_kwargs: null}}
  - {ours: model.quantization=nf4, how: convert, trl: {load_in_4bit: false, bnb_4bit_quant_type: nf4}, note: ""}
  - {ours: model.quantization=nf4, how: by_hand, trl: {quantization_config: null}}
  - {ours: model.compile, how: machinery, trl: {torch_compile: false}, verl: {actor.use_torch_compile: true}}
  - {ours: "model.fast_path, which is on", how: machinery, trl: {use_liger_kernel: false, use_liger_loss: false},
    verl: {model.use_liger: false, model.use_remove_padding: true, model.use_fused_kernels: false}}
  - {ours: model.lora.rank, how: convert, trl: {lora_r: 16}, verl: {model.lora_rank: 0, model.lora.rank: 0},
    note: "They train all weights by default, we an adapter of rank 32"}
  - {ours: model.lora.alpha, how: convert,
    trl: {lora_alpha: 32, use_rslora: false}, verl: {model.lora_alpha: 16, model.lora.alpha: 32}}
  - {ours: model.lora.targets, how: convert, trl: {lora_target_modules: null}, verl: {model.target_modules: all-linear},
    note: "Our `all-linear` leaves routers out"}
  - {ours: model.lora.targets, how: by_hand, trl: {exclude_modules: null},
    verl: {model.exclude_modules: null, model.lora.target_modules: null}}
  - {ours: "model.lora.*: LoRA is always on", how: convert, trl: {use_peft: false}}
  - {ours: "model.lora.*", how: by_hand, trl: {peft_config: null}}

  - {ours: data.train, how: convert, verl: {data.train_files: "???"},
    trl: {dataset_name: "???", dataset_config: null, dataset_train_split: train, train_dataset: null}}
  - {ours: data.eval, how: convert, trl: {dataset_test_split: test, eval_dataset: null}, verl: {data.val_files: null}}
  - {ours: "data.train, or tasks for a mix", how: by_hand, trl: {datasets: null, dataset_mixture: null}}
  - {ours: data.prompt_column, how: copy, trl: {dataset_prompt_column: null}, verl: {data.prompt_key: null}}
  - {ours: data.system_prompt, how: copy, trl: {system_prompt: null}}
  - {ours: data.max_prompt_tokens, how: convert, trl: {max_prompt_length: null},
    verl: {data.max_prompt_length: 512, data.filter_overlong_prompts: false, data.truncation: error},
    note: "We leave a longer prompt out, and never cut it"}
  - {ours: data.max_prompt_tokens, how: machinery, verl: {rollout.prompt_length: null}}
  - {ours: data.chat_template, how: copy,
    trl: {chat_template: null, chat_template_path: null}, verl: {model.custom_chat_template: null}}
  - {ours: data.chat_template_kwargs.NAME, how: convert,
    trl: {chat_template_kwargs: null}, verl: {data.apply_chat_template_kwargs: null}}
  - {ours: data.shuffle, how: copy, trl: {shuffle_dataset: true}, verl: {data.shuffle: true}}

  - {ours: reward.fn, how: convert, trl: {reward_funcs: null}, note: "",
    verl: {custom_reward_function.path: null, custom_reward_function.name: compute_score}}
  - {ours: reward.weights, how: convert, trl: {reward_weights: null}}
  - {ours: reward.args.LABEL.NAME, how: convert, verl: {custom_reward_function.reward_kwargs: null}}
  - {ours: reward=model and reward.model, how: convert, trl: {reward_model_name_or_path: null},
    verl: {reward_model.enable: false, reward_model.model_path: null, reward_model.model.path: null}}
  - {ours: reward=model and reward.model, how: machinery, trl: {reward_processing_classes: null}}
  - {ours: "reward.fn, which needs no manager", how: convert,
    verl: {reward_manager.name: naive, reward_model.reward_manager: naive}}
  - {ours: "reward=code, which brings its own sandbox", how: by_hand,
    verl: {sandbox_fusion: null, reward_model.sandbox_fusion: null}}
  - {ours: tools, how: by_hand, trl: {tools: null, environment_factory: null},
    verl: {rollout.multi_turn.function_tool_path: null, rollout.multi_turn.tool_config_path: null},
    note: "verl's functions, without their decorator"}
  - {ours: "tools or env, either of which turns it on", how: by_hand,
    verl: {rollout.multi_turn.enable: false, data.tool_config_path: null}}
  - {ours: env, how: by_hand, verl: {rollout.multi_turn.interaction_config_path: null}}
  - {ours: rollout.max_turns, how: by_hand, trl: {max_tool_calling_iterations: null},
    verl: {rollout.multi_turn.max_assistant_turns: null, rollout.multi_turn.max_user_turns: null},
    note: "Ours is 8, and TRL's number plus 1. TRL has no limit by default"}
  - {ours: rollout.max_observation_tokens, how: by_hand, verl: {rollout.multi_turn.max_tool_response_length: null}}

  - {ours: rollout.group_size, how: copy, trl: {num_generations: 8}, verl: {rollout.n: 1}, note: ""}
  - {ours: "rollout.prompts, which counts prompts", how: convert, trl: {generation_batch_size: null},
    verl: {data.train_batch_size: 1024, data.gen_batch_size: null},
    note: "TRL's counts responses: by default `per_device_train_batch_size` x GPUs x `gradient_accumulation_steps`"}
  - {ours: rollout.max_new_tokens, how: convert, trl: {max_completion_length: 512},
    verl: {data.max_response_length: 512, rollout.response_length: null}, note: ""}
  - {ours: rollout.temperature, how: copy, trl: {temperature: 1.0}, verl: {rollout.temperature: 1.0}}
  - {ours: rollout.stop and rollout.temperature, how: by_hand, trl: {generation_kwargs: null}}
  - {ours: "eval.top_p. In training it would bias the gradient", how: convert,
    trl: {top_p: 1.0}, verl: {rollout.top_p: 1.0, rollout.val_kwargs.top_p: 1.0}}
  - {ours: "eval.top_k. In training it would bias the gradient", how: convert,
    trl: {top_k: 0}, verl: {rollout.top_k: -1, rollout.val_kwargs.top_k: -1}}

  - {ours: "train.steps, which counts batches and not updates", how: convert,
    trl: {max_steps: -1}, verl: {trainer.total_training_steps: null}, note: "TRL's counts updates"}
  - {ours: train.epochs, how: convert, trl: {num_train_epochs: 3}, verl: {trainer.total_epochs: 30}}
  - {ours: "train.updates, the updates that a batch is split into", how: convert,
    trl: {steps_per_generation: null}, verl: {actor.ppo_mini_batch_size: 256},
    note: "Ours is 4. TRL's is `steps_per_generation` / `gradient_accumulation_steps`, which is 1; verl's is
      `train_batch_size` / `ppo_mini_batch_size`"}
  - {ours: "train.micro_batch_tokens for memory, and rollout.prompts and train.updates for an update's size",
    how: convert, trl: {per_device_train_batch_size: 8, gradient_accumulation_steps: 1}}
  - {ours: train.micro_batch_tokens, how: machinery, trl: {auto_find_batch_size: false},
    verl: {actor.use_dynamic_bsz: false, actor.ppo_micro_batch_size: null, actor.ppo_micro_batch_size_per_gpu: null,
      actor.ppo_max_token_len_per_gpu: 16384, rollout.log_prob_micro_batch_size_per_gpu: null,
      rollout.log_prob_max_token_len_per_gpu: null}}
  - {ours: train.passes, how: copy, trl: {num_iterations: 1}, verl: {actor.ppo_epochs: 1}, note: ""}
  - {ours: train.lr, how: copy, trl: {learning_rate: 1.0e-6}, verl: {actor.optim.lr: 1.0e-6},
    note: "Their default is 1e-6, ours 1e-5"}
  - {ours: train.schedule, how: convert, trl: {lr_scheduler_type: linear},
    verl: {actor.optim.lr_scheduler_type: constant}, note: "TRL's default is `linear`, ours `constant`"}
  - {ours: train.schedule, how: convert, verl: {actor.optim.warmup_style: null, actor.optim.lr_decay_style: null}}
  - {ours: "train.min_lr, which is a rate and no share", how: convert,
    trl: {lr_scheduler_kwargs: null}, verl: {actor.optim.min_lr_ratio: 0.0, actor.optim.min_lr: 0.0}}
  - {ours: train.warmup_steps, how: convert, trl: {warmup_steps: 0}, verl: {actor.optim.lr_warmup_steps: -1},
    note: "They have no warm-up by default, we five steps"}
  - {ours: train.warmup_ratio, how: convert, trl: {warmup_ratio: 0.0}, verl: {actor.optim.lr_warmup_steps_ratio: 0.0}}
  - {ours: train.weight_decay, how: copy, trl: {weight_decay: 0.0}, verl: {actor.optim.weight_decay: 0.01},
    note: "verl's default is 0.01, ours 0"}
  - {ours: train.betas, how: convert,
    trl: {adam_beta1: 0.9, adam_beta2: 0.999}, verl: {actor.optim.betas: [0.9, 0.999]}}
  - {ours: train.eps, how: copy,
    trl: {adam_epsilon: 1.0e-8}, verl: {actor.optim.override_optimizer_config.eps: 1.0e-8}}
  - {ours: train.max_grad_norm, how: copy,
    trl: {max_grad_norm: 1.0}, verl: {actor.optim.clip_grad: 1.0, actor.grad_clip: 1.0}}
  - {ours: train.activation_checkpointing, how: copy,
    trl: {gradient_checkpointing: null}, verl: {model.enable_gradient_checkpointing: null}}
  - {ours: train.fsdp, how: machinery,
    trl: {fsdp: null, fsdp_config: null, deepspeed: null}, verl: {actor.strategy: fsdp, actor.fsdp_config: null}}
  - {ours: train.save_every, how: convert, trl: {save_steps: 500, save_strategy: steps}, verl: {trainer.save_freq: -1}}
  - {ours: train.keep_checkpoints, how: copy,
    trl: {save_total_limit: null}, verl: {trainer.max_actor_ckpt_to_keep: null}}

  - {ours: eval.every, how: convert, verl: {trainer.test_freq: -1},
    trl: {eval_steps: null, eval_strategy: "no", evaluation_strategy: null}}
  - {ours: eval.every, how: machinery,
    trl: {eval_on_start: false, do_eval: false}, verl: {trainer.val_before_train: true}}
  - {ours: eval.samples, how: convert, trl: {num_generations_eval: null}, verl: {rollout.val_kwargs.n: 1}}
  - {ours: eval.temperature, how: convert,
    verl: {rollout.val_kwargs.temperature: 0, rollout.val_kwargs.do_sample: false}}
  - {ours: eval.limit, how: convert, verl: {data.val_max_samples: -1}}
  - {ours: eval.patience, how: by_hand, trl: {early_stopping_patience: null}}

  - {ours: "algo=, as in algo=dr_grpo", how: convert,
    trl: {loss_type: dapo}, verl: {algorithm.adv_estimator: gae, actor.policy_loss.loss_mode: vanilla}}
  - {ours: algo=gspo, how: convert, trl: {importance_sampling_level: token}}
  - {ours: algo.advantage, how: convert, trl: {scale_rewards: group}, verl: {algorithm.norm_adv_by_std_in_grpo: true},
    note: "Their standard deviation is `algo.std=sample`"}
  - {ours: algo.whiten, how: convert, trl: {normalize_advantages: false}}
  - {ours: algo.per_reward, how: convert, trl: {multi_objective_aggregation: sum_then_normalize}}
  - {ours: algo.reduction, how: convert, verl: {actor.loss_agg_mode: token-mean},
    note: "Their default (in TRL, by `loss_type`) is `token_mean`, ours `sequence_mean`"}
  - {ours: algo.clip.low, how: convert, trl: {epsilon: 0.2}, verl: {actor.clip_ratio_low: 0.2}, note: ""}
  - {ours: algo.clip.high, how: convert, trl: {epsilon_high: null}, verl: {actor.clip_ratio_high: 0.2},
    note: "For CISPO, TRL's 5 is our 4"}
  - {ours: algo.clip.low and algo.clip.high, how: convert, verl: {actor.clip_ratio: 0.2}}
  - {ours: algo.clip.dual, how: convert, trl: {delta: null}, verl: {actor.clip_ratio_c: 3.0},
    note: "verl's dual clip is on by default, at 3. Ours is off"}
  - {ours: algo.gate.tau_positive, how: copy, trl: {sapo_temperature_pos: 1.0}, verl: {actor.tau_pos: 1.0}}
  - {ours: algo.gate.tau_negative, how: copy, trl: {sapo_temperature_neg: 1.05}, verl: {actor.tau_neg: 1.05}}
  - {ours: "an objective of your own, as in examples/methods/high_entropy.py", how: by_hand,
    trl: {top_entropy_quantile: 1.0}}
  - {ours: algo.entropy, how: copy, trl: {entropy_coef: 0.0}, verl: {actor.entropy_coeff: 0.0}}
  - {ours: algo.kl.beta, how: convert, trl: {beta: 0.0}, note: "",
    verl: {actor.use_kl_loss: false, actor.kl_loss_coef: 0.001, algorithm.kl_ctrl.kl_coef: 0.001}}
  - {ours: algo.kl.estimator, how: convert, trl: {use_bias_correction_kl: true}, verl: {actor.kl_loss_type: low_var_kl},
    note: "TRL's default has the gradient of our `k2`"}
  - {ours: algo.kl.placement, how: convert, verl: {algorithm.use_kl_in_reward: false, algorithm.kl_penalty: kl}}
  - {ours: algo.kl.refresh_every, how: convert,
    trl: {sync_ref_model: false, ref_model_sync_steps: 512, ref_model_mixup_alpha: 0.6}}
  - {ours: algo.overlong.mask, how: copy, trl: {mask_truncated_completions: false}}
  - {ours: algo.overlong.factor and algo.overlong.start, how: convert,
    verl: {overlong_buffer.enable: false, overlong_buffer.len: 0, overlong_buffer.penalty_factor: 0.0,
      reward_kwargs.max_resp_len: null}}
  - {ours: algo.collector=dynamic, how: convert,
    verl: {algorithm.filter_groups.enable: false, algorithm.filter_groups.metric: null}}
  - {ours: algo.rounds.max, how: convert, verl: {algorithm.filter_groups.max_num_gen_batches: 0}}
  - {ours: algo.mismatch.cap, how: convert, trl: {vllm_importance_sampling_clip_max: 3.0},
    verl: {algorithm.rollout_correction.rollout_is: null},
    note: "verl's is off, and TRL's is 3 and masks whole sequences. Ours is 2, for each token"}
  - {ours: algo.mismatch.cap, how: convert,
    trl: {vllm_importance_sampling_correction: true, vllm_importance_sampling_cap: null,
      vllm_importance_sampling_mode: sequence_mask},
    verl: {algorithm.rollout_correction.rollout_is_threshold: 2.0, actor.tis_imp_ratio_cap: -1}}
  - {ours: algo.mismatch.reuse_logprobs, how: convert, verl: {algorithm.rollout_correction.bypass_mode: false}}
  - {ours: algo.gae.gamma, how: copy, verl: {algorithm.gamma: 1.0}}
  - {ours: algo.gae.lam, how: copy, verl: {algorithm.lam: 1.0}}
  - {ours: algo.critic.lr, how: copy, verl: {critic.optim.lr: 1.0e-5, critic.lr: null}}
  - {ours: algo.critic.clip, how: copy, verl: {critic.cliprange_value: 0.5}}
  - {ours: algo.critic.max_grad_norm, how: copy, verl: {critic.optim.clip_grad: 1.0, critic.grad_clip: 1.0}}
  - {ours: algo.critic.pretrain_steps, how: convert, verl: {trainer.critic_warmup: 0}}
  - {ours: algo=distill and algo.teacher, how: by_hand, verl: {distillation: null}}
  - {ours: rollout.staleness, how: by_hand, verl: {async_training: null, trainer.v1.trainer_mode: sync}}

  - {ours: "sampler=vllm, vllm_server or transformers", how: machinery,
    trl: {use_vllm: false, vllm_mode: colocate}, verl: {rollout.name: null},
    note: "On CUDA we use vLLM by default, and TRL does not"}
  - {ours: "sampler.vllm.kv_cache_gib, which is planned for you", how: machinery,
    trl: {vllm_gpu_memory_utilization: 0.3}, verl: {rollout.gpu_memory_utilization: 0.5}}
  - {ours: sampler.vllm.sleep, how: machinery,
    trl: {vllm_enable_sleep_mode: false}, verl: {rollout.free_cache_engine: true}}
  - {ours: sampler.vllm.max_num_seqs, how: machinery, verl: {rollout.max_num_seqs: 256}}
  - {ours: sampler.vllm.enforce_eager, how: machinery, verl: {rollout.enforce_eager: false}}
  - {ours: "sampler=vllm_server, with that set on the server", how: machinery,
    trl: {vllm_tensor_parallel_size: 1}, verl: {rollout.tensor_model_parallel_size: 2}}
  - {ours: data.max_prompt_tokens and rollout.max_new_tokens, how: machinery,
    trl: {vllm_max_model_length: null, max_seq_length: null}, verl: {rollout.max_model_len: null}}
  - {ours: sampler.server.urls, how: machinery,
    trl: {vllm_server_base_url: null, vllm_server_host: null, vllm_server_port: 8000}}
  - {ours: sampler.server.timeout, how: machinery, trl: {vllm_server_timeout: 240}}
  - {ours: logger=wandb or logger=tensorboard, how: convert,
    trl: {report_to: none}, verl: {trainer.logger: [console, wandb]}}
  - {ours: logger.wandb.project, how: copy,
    trl: {wandb_project: null, project: null}, verl: {trainer.project_name: null}}
  - {ours: logger.wandb.entity, how: copy, trl: {wandb_entity: null}}
  - {ours: logger.wandb.name, how: copy, trl: {run_name: null}, verl: {trainer.experiment_name: null}}
  - {ours: "the run folder, which has every step and every response", how: machinery,
    trl: {logging_steps: 10, logging_strategy: steps, logging_dir: null, log_completions: false},
    verl: {trainer.rollout_data_dir: null, trainer.validation_data_dir: null}}
  - {ours: grpo export --push, how: by_hand, trl: {push_to_hub: false, hub_model_id: null, hub_private_repo: null}}
  - {ours: "--checkpoint best, in grpo eval and grpo export", how: by_hand,
    trl: {load_best_model_at_end: false, metric_for_best_model: null}}
  - {ours: grpo eval, how: by_hand, verl: {trainer.val_only: false}}
  - {ours: --nproc, how: machinery, verl: {trainer.n_gpus_per_node: 8}}
  - {ours: "torchrun, with the same command on each node", how: machinery, verl: {trainer.nnodes: 1}}

# These change results, and we have nothing for them. Each has the value at which it does nothing.
unsupported:
  trl: {min_p: null, repetition_penalty: 1.0, vllm_structured_outputs_regex: null, optim: adamw_torch, fp16: false,
    load_in_8bit: false, lora_dropout: 0.0, use_dora: false, lora_modules_to_save: null, lora_target_parameters: null,
    neftune_noise_alpha: null, router_aux_loss_coef: 0.0, use_adaptive_entropy: false, off_policy_mask_threshold: null,
    vllm_importance_sampling_clip_min: null, reward_clip_range: null, rollout_func: null, callbacks: null,
    optimizers: null, vllm_sampling_params: null, vllm_guided_decoding_regex: null}
  verl: {actor.optim.optimizer: AdamW, actor.loss_scale_factor: null, actor.shuffle: false, model.lora.dropout: 0.0,
    algorithm.kl_ctrl.type: fixed, algorithm.rollout_correction.rollout_rs: null, algorithm.use_pf_ppo: false,
    rollout.ignore_eos: false, rollout.quantization: null, rollout.agent.agent_loop_config_path: null,
    data.train_max_samples: -1, data.custom_cls.path: null, data.image_key: null, critic.model.path: null,
    ref.model.path: null}

# These concern only their memory, speed, logs and files. `*` is any text.
machinery:
  trl: [attn_implementation, "vllm_*", "hub_*", token, "log_*", "logging_*", "dataloader_*", "ddp_*", "trackio_*",
    "torch_compile_*", "eval_*", "save_*", "*_full_eval", "include_*", "wandb_*", "use_transformers_*", "bnb_4bit_*",
    use_bnb_nested_quant, gradient_checkpointing_kwargs, per_device_eval_batch_size, overwrite_output_dir,
    overwrite_hub_revision, remove_unused_columns, average_tokens_across_devices, tf32, liger_kernel_config, use_cache,
    torch_empty_cache_steps, disable_tqdm, prediction_loss_only, batch_eval_metrics, enable_jit_checkpoint,
    greater_is_better, ignore_data_skip, restore_callback_states_from_checkpoint, full_determinism, use_cpu,
    accelerator_config, parallelism_config, label_names, debug, skip_memory_metrics, do_train, do_predict, local_rank,
    disable_dropout, cast_lm_head_to_fp32, ds3_gather_for_generation, pad_to_multiple_of, cache_implementation,
    num_completions_to_print, transformers_continuous_batching_config, lora_task_type, dataset_streaming,
    dataset_num_proc, device_map, low_cpu_mem_usage, fast_inference, max_lora_rank, gpu_memory_utilization,
    random_state, offload_embedding, "unsloth_*"]
  verl: ["*fsdp*", "*megatron*", "*veomni*", "*torchtitan*", "*mindspeed*", "*profile*", "*offload*", "*parallel_size",
    "*micro_batch_size*", "*max_token_len*", "*use_dynamic_bsz", "*.strategy", "*_workers", "*.checkpoint.*",
    "*use_torch_compile", "*use_remove_padding", "*use_shm", "*fused_kernel*", "*entropy_checkpointing",
    "*entropy_from_logits*", "*nnodes", "*n_gpus_per_node", "*enable_gradient_checkpointing", "*_ckpt_*", "ray_*",
    "transfer_queue.*", "hydra.*", "*_target_", model_engine, nccl_timeout, hybrid_engine, "model.tiled_mlp.*",
    model.lora.merge, rollout.mode, rollout.load_format, rollout.dtype,
    rollout.layered_summon, rollout.max_num_batched_tokens,
    rollout.enable_chunked_prefill, rollout.enable_prefix_caching, rollout.enable_sleep_mode, rollout.disable_log_stats,
    rollout.calculate_log_probs, rollout.multi_stage_wake_up, rollout.cudagraph_capture_sizes,
    rollout.skip_tokenizer_init, "rollout.engine_kwargs.*", "rollout.checkpoint_engine.*", "rollout.prometheus.*",
    "rollout.trace.*", rollout.update_weights_bucket_megabytes, "reward_model.rollout.*", reward_model.use_reward_loop,
    overlong_buffer.log, "data.return_*", data.val_batch_size, data.validation_shuffle, data.reward_fn_key,
    trainer.balance_batch, trainer.device, trainer.log_val_generations, trainer.default_hdfs_dir, trainer.use_v1,
    trainer.use_legacy_worker_impl, actor.calculate_entropy, actor.optim.override_optimizer_config.overlap_*,
    actor.optim.override_optimizer_config.use_precision_aware_optimizer]

# Defaults that take the place of those above: RLOOConfig's, those of TRL's command line, a script's, PEFT's and
# Unsloth's. The `old_` ones are those of TRL while it had max_prompt_length, and of verl in early 2025.
layers:
  old_verl: {actor.entropy_coeff: 0.001, actor.clip_ratio_low: null, actor.clip_ratio_high: null,
    actor.clip_ratio_c: null}
  old_trl: {use_bias_correction_kl: false}
  script: {dataset_prompt_column: prompt}
  rloo: {num_generations: 2, beta: 0.05}
  model_config: {lora_dropout: 0.05}
  lora_config: {lora_r: 8, lora_alpha: 8}
  unsloth: {per_device_train_batch_size: 4, gradient_accumulation_steps: 2, learning_rate: 5.0e-5, weight_decay: 0.001,
    warmup_ratio: 0.1, optim: adamw_8bit, seed: 3407, loss_type: bnpo, beta: 0.001, use_bias_correction_kl: false,
    vllm_importance_sampling_correction: false}
  unsloth_model: {load_in_4bit: true, max_seq_length: 2048}
  unsloth_lora: {lora_r: 16, lora_alpha: 16, lora_target_modules: all-linear}

# The rewards that TRL's command line and open-r1 know by name, with our nearest or the function itself.
rewards:
  accuracy: math
  accuracy_reward: math
  reasoning_accuracy_reward: math
  format: think_format
  think_format_reward: trl.rewards:think_format_reward

# Any other key under one of these is verl's too.
verl_sections:
  [actor, actor_rollout_ref, algorithm, critic, custom_reward_function, global_profiler, ray_init, ray_kwargs,
  reward_model, trainer, transfer_queue]
