# The settings of TRL and verl, for the error that names ours. `theirs` has TRL's names and the ends of verl's keys.
# An entry with a `note`, even an empty one, is a row of docs/migrating.md: `python scripts/migrating_table.py` prints them.
equivalents:
  - ours: run.dir
    theirs: [output_dir, trainer.default_local_dir]
    note: ""
  - ours: "run.dir: the same command resumes"
    theirs: [resume_from_checkpoint, trainer.resume_mode, trainer.resume_from_path]
  - ours: data.seed for the held-out split, and seed for the order
    theirs: [data_seed]
  - ours: model.name
    theirs: [model_name_or_path, model.path]
  - ours: model.name, which brings its tokenizer
    theirs: [processing_class]
  - ours: model.adapter
    theirs: [model.lora_adapter_path]
  - ours: model.revision
    theirs: [model_revision]
  - ours: model.trust_remote_code
    theirs: [trust_remote_code]
  - ours: model.dtype
    theirs: [dtype, torch_dtype, bf16, model_dtype]
  - ours: model.dtype, model.revision and model.trust_remote_code
    theirs: [model_init_kwargs]
  - ours: model.quantization=nf4
    theirs: [load_in_4bit, bnb_4bit_quant_type, use_bnb_nested_quant, quantization_config]
    note: ""
  - ours: model.compile
    theirs: [torch_compile, use_torch_compile]
  - ours: model.fast_path, which is on
    theirs: [use_liger_kernel, use_liger_loss, use_liger, use_remove_padding, use_fused_kernels]
  - ours: model.lora.rank
    theirs: [lora_r, lora_rank, lora.r]
    note: "They train all weights by default, we an adapter of rank 32"
  - ours: model.lora.alpha
    theirs: [lora_alpha]
  - ours: model.lora.targets
    theirs: [lora_target_modules, target_modules, exclude_modules]
    note: "Our `all-linear` leaves routers out"
  - ours: "model.lora.*: LoRA is always on"
    theirs: [use_peft, peft_config]
  - ours: data.train
    theirs: [dataset_name, dataset_config, dataset_train_split, train_dataset, data.train_files]
  - ours: data.eval
    theirs: [dataset_test_split, eval_dataset, data.val_files]
  - ours: data.prompt_column
    theirs: [data.prompt_key]
  - ours: data.max_prompt_tokens
    theirs: [max_prompt_length, filter_overlong_prompts, rollout.prompt_length]
    note: ""
  - ours: data.chat_template_kwargs.NAME
    theirs: [data.apply_chat_template_kwargs]
    note: ""
  - ours: reward.fn
    theirs: [reward_funcs, custom_reward_function.path, custom_reward_function.name]
    note: ""
  - ours: reward.weights
    theirs: [reward_weights]
    note: ""
  - ours: reward.args.LABEL.NAME
    theirs: [reward_kwargs]
    note: "In TRL, a factory's arguments"
  - ours: reward=model and reward.model
    theirs: [reward_model.model.path, reward.reward_model, reward_processing_classes]
  - ours: reward=code, which brings its own sandbox
    theirs: [reward.sandbox_fusion]
  - ours: tools
    theirs: [environment_factory, data.tool_config_path, multi_turn.function_tool_path, multi_turn.tool_config_path]
    note: "verl's functions, without their decorator"
  - ours: tools or env, either of which turns it on
    theirs: [multi_turn.enable]
  - ours: env
    theirs: [multi_turn.interaction_config_path]
  - ours: rollout.max_turns
    theirs: [max_tool_calling_iterations, multi_turn.max_assistant_turns, multi_turn.max_user_turns]
    note: "Ours is 8, and TRL's number plus 1. TRL has no limit by default"
  - ours: rollout.max_observation_tokens
    theirs: [multi_turn.max_tool_response_length]
  - ours: rollout.group_size
    theirs: [num_generations, rollout.n]
    note: ""
  - ours: rollout.prompts, which counts prompts
    theirs: [generation_batch_size, train_batch_size, gen_batch_size]
    note: "TRL's counts responses"
  - ours: rollout.max_new_tokens
    theirs: [max_completion_length, max_response_length, rollout.response_length]
    note: ""
  - ours: rollout.temperature
    theirs: [temperature]
    note: ""
  - ours: rollout.stop and rollout.temperature
    theirs: [generation_kwargs]
  - ours: train.steps, which counts batches and not updates
    theirs: [max_steps, total_training_steps]
    note: "TRL's counts updates"
  - ours: train.epochs
    theirs: [num_train_epochs, total_epochs]
    note: ""
  - ours: train.updates, the updates that a batch is split into
    theirs: [steps_per_generation, ppo_mini_batch_size]
    note: "Ours is 4. TRL's is `steps_per_generation` / `gradient_accumulation_steps`, which is 1; verl's is `train_batch_size` / `ppo_mini_batch_size`"
  - ours: train.lr
    theirs: [learning_rate, optim.lr]
    note: "Their default is 1e-6, ours 1e-5"
  - ours: train.schedule
    theirs: [lr_scheduler_type, optim.warmup_style]
    note: "TRL's default is `linear`, ours `constant`"
  - ours: train.warmup_steps
    theirs: [warmup_steps, lr_warmup_steps]
  - ours: train.warmup_steps, which counts steps and is no share
    theirs: [warmup_ratio, lr_warmup_steps_ratio]
  - ours: train.weight_decay
    theirs: [weight_decay]
  - ours: train.max_grad_norm
    theirs: [max_grad_norm, grad_clip, clip_grad]
  - ours: train.micro_batch_tokens for memory, and rollout.prompts and train.updates for an update's size
    theirs: [per_device_train_batch_size, gradient_accumulation_steps, auto_find_batch_size, use_dynamic_bsz,
      ppo_micro_batch_size, ppo_micro_batch_size_per_gpu, ppo_max_token_len_per_gpu,
      log_prob_micro_batch_size_per_gpu, log_prob_max_token_len_per_gpu]
  - ours: train.activation_checkpointing
    theirs: [gradient_checkpointing, enable_gradient_checkpointing]
  - ours: train.fsdp
    theirs: [fsdp, fsdp_config, deepspeed, actor.strategy]
  - ours: train.save_every
    theirs: [save_steps, save_strategy, save_freq]
  - ours: train.keep_checkpoints
    theirs: [save_total_limit, max_actor_ckpt_to_keep]
  - ours: eval.every
    theirs: [eval_steps, eval_strategy, eval_on_start, do_eval, test_freq, val_before_train]
  - ours: eval.samples
    theirs: [num_generations_eval, val_kwargs.n]
  - ours: eval.temperature
    theirs: [val_kwargs.temperature, val_kwargs.do_sample]
  - ours: eval.top_p. In training it would bias the gradient
    theirs: [top_p]
  - ours: eval.top_k. In training it would bias the gradient
    theirs: [top_k]
  - ours: eval.limit
    theirs: [data.val_max_samples]
  - ours: eval.patience
    theirs: [early_stopping_patience]
  - ours: algo=, as in algo=dr_grpo
    theirs: [loss_type, adv_estimator, policy_loss.loss_mode]
  - ours: algo=gspo
    theirs: [importance_sampling_level]
  - ours: algo.advantage
    theirs: [scale_rewards, norm_adv_by_std_in_grpo]
    note: "Their standard deviation is `algo.std=sample`"
  - ours: algo.per_reward
    theirs: [multi_objective_aggregation]
    note: ""
  - ours: algo.reduction
    theirs: [loss_agg_mode]
    note: "Their default (in TRL, by `loss_type`) is `token_mean`, ours `sequence_mean`"
  - ours: algo.clip.low
    theirs: [epsilon, clip_ratio_low]
    note: ""
  - ours: algo.clip.high
    theirs: [epsilon_high, clip_ratio_high]
    note: "For CISPO, TRL's 5 is our 4"
  - ours: algo.clip.low and algo.clip.high
    theirs: [clip_ratio, cliprange]
  - ours: algo.gate.tau_positive
    theirs: [sapo_temperature_pos, tau_pos]
  - ours: algo.gate.tau_negative
    theirs: [sapo_temperature_neg, tau_neg]
  - ours: algo.entropy
    theirs: [entropy_coef, entropy_coeff]
  - ours: algo.kl.beta
    theirs: [beta, use_kl_loss, kl_loss_coef, kl_coef]
    note: ""
  - ours: algo.kl.estimator
    theirs: [kl_loss_type, algorithm.kl_penalty]
  - ours: algo.kl.placement
    theirs: [use_kl_in_reward]
  - ours: algo.kl.refresh_every
    theirs: [sync_ref_model, ref_model_sync_steps]
  - ours: algo.overlong.mask
    theirs: [mask_truncated_completions]
    note: ""
  - ours: algo.overlong.factor and algo.overlong.start
    theirs: [overlong_buffer, overlong_buffer_cfg]
  - ours: algo.collector=dynamic
    theirs: [filter_groups.enable, filter_groups.metric]
    note: ""
  - ours: algo.rounds.max
    theirs: [max_num_gen_batches]
  - ours: algo.mismatch.cap
    theirs: [vllm_importance_sampling_correction, vllm_importance_sampling_cap, vllm_importance_sampling_clip_max,
      tis_imp_ratio_cap, rollout_is, rollout_is_threshold]
    note: "TRL's is 3 and masks whole sequences; ours is 2, for each token"
  - ours: algo.gae.gamma
    theirs: [algorithm.gamma]
  - ours: algo.gae.lam
    theirs: [algorithm.lam]
  - ours: algo.critic.lr
    theirs: [critic.optim.lr, critic.lr]
  - ours: algo.critic.clip
    theirs: [cliprange_value]
  - ours: algo.critic.max_grad_norm
    theirs: [critic.grad_clip]
  - ours: algo.critic.pretrain_steps
    theirs: [critic_warmup]
  - ours: sampler=vllm, vllm_server or transformers
    theirs: [use_vllm, vllm_mode, rollout.name]
    note: "On CUDA we use vLLM by default, and TRL does not"
  - ours: sampler.vllm.kv_cache_gib, which is planned for you
    theirs: [vllm_gpu_memory_utilization, gpu_memory_utilization]
  - ours: sampler.vllm.sleep
    theirs: [vllm_enable_sleep_mode, free_cache_engine]
  - ours: sampler.vllm.max_num_seqs
    theirs: [rollout.max_num_seqs]
  - ours: sampler.vllm.enforce_eager
    theirs: [rollout.enforce_eager]
  - ours: sampler=vllm_server, with that set on the server
    theirs: [vllm_tensor_parallel_size, tensor_model_parallel_size]
  - ours: data.max_prompt_tokens and rollout.max_new_tokens
    theirs: [vllm_max_model_length, max_model_len]
  - ours: sampler.server.urls
    theirs: [vllm_server_base_url, vllm_server_host, vllm_server_port]
  - ours: sampler.server.timeout
    theirs: [vllm_server_timeout]
  - ours: logger=wandb or logger=tensorboard
    theirs: [report_to, trainer.logger]
    note: ""
  - ours: logger.wandb.project
    theirs: [project, project_name]
  - ours: logger.wandb.name
    theirs: [run_name, experiment_name]
  - ours: the run folder, which has every step and every response
    theirs: [logging_steps, logging_strategy, logging_dir, log_completions, rollout_data_dir, validation_data_dir]
  - ours: grpo export --push
    theirs: [push_to_hub, hub_model_id, hub_private_repo]
    note: ""
  - ours: --checkpoint best, in grpo eval and grpo export
    theirs: [load_best_model_at_end, metric_for_best_model]
  - ours: grpo eval
    theirs: [trainer.val_only]
  - ours: --nproc
    theirs: [n_gpus_per_node]
  - ours: "torchrun, with the same command on each node"
    theirs: [nnodes]
unsupported:
  [num_iterations, ppo_epochs, lr_scheduler_kwargs, optim, optim_args, adam_beta1, adam_beta2, adam_epsilon,
  optim_target_modules, average_tokens_across_devices, label_smoothing_factor, fp16, bf16_full_eval,
  fp16_full_eval, tf32, gradient_checkpointing_kwargs, torch_compile_backend, torch_compile_mode,
  liger_kernel_config, use_cache, neftune_noise_alpha, torch_empty_cache_steps, logging_first_step,
  log_on_each_node, logging_nan_inf_filter, include_num_input_tokens_seen, log_level, log_level_replica,
  disable_tqdm, trackio_space_id, trackio_bucket_id, trackio_static_space_id, eval_delay,
  per_device_eval_batch_size, prediction_loss_only, eval_do_concat_batches, eval_use_gather_object,
  eval_accumulation_steps, include_for_metrics, batch_eval_metrics, save_only_model, save_on_each_node,
  enable_jit_checkpoint, hub_token, hub_strategy, hub_always_push, hub_revision, greater_is_better,
  ignore_data_skip, restore_callback_states_from_checkpoint, full_determinism, use_cpu, accelerator_config,
  parallelism_config, dataloader_drop_last, dataloader_num_workers, dataloader_pin_memory,
  dataloader_persistent_workers, dataloader_prefetch_factor, dataloader_multiprocessing_context,
  dataloader_in_order, remove_unused_columns, label_names, train_sampling_strategy, length_column_name,
  ddp_find_unused_parameters, ddp_bucket_cap_mb, ddp_broadcast_buffers, ddp_static_graph, ddp_backend,
  ddp_timeout, debug, skip_memory_metrics, do_train, do_predict, local_rank, router_aux_loss_coef,
  disable_dropout, cast_lm_head_to_fp32, ds3_gather_for_generation, shuffle_dataset, pad_to_multiple_of,
  min_p, repetition_penalty, cache_implementation, vllm_model_impl, vllm_structured_outputs_regex,
  vllm_group_port, delta, vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg,
  ref_model_mixup_alpha, top_entropy_quantile, use_adaptive_entropy, entropy_coef_min, entropy_coef_max,
  entropy_coef_delta, entropy_target, vllm_importance_sampling_mode, vllm_importance_sampling_clip_min,
  off_policy_mask_threshold, use_bias_correction_kl, log_multimodal, num_completions_to_print,
  log_unique_prompts, log_completions_hub_repo, use_transformers_continuous_batching,
  transformers_continuous_batching_config, use_transformers_paged, attn_implementation, lora_dropout,
  lora.dropout, lora_target_parameters, lora_modules_to_save, lora_task_type, use_rslora, use_dora,
  load_in_8bit, bnb_4bit_quant_storage, clip_ratio_c, data.tokenizer, data.use_shm, data.train_max_samples,
  data.reward_fn_key, data.val_batch_size, data.return_raw_input_ids, data.return_raw_chat,
  data.return_full_prompt, data.shuffle, data.validation_shuffle, data.filter_overlong_prompts_workers,
  data.truncation, data.image_key, data.video_key, data.image_patch_size, data.custom_cls, data.sampler,
  data.datagen, data.return_multi_modal_inputs, rollout_func, callbacks, optimizers, critic.model.path,
  ref.model.path, reward.reward_manager]
# Any other key under one of these is verl's too, and unsupported.
verl_sections:
  [actor, actor_rollout_ref, algorithm, critic, custom_reward_function, global_profiler, ray_init, ray_kwargs,
  reward_model, trainer, transfer_queue]
