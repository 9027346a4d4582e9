"""Answers a setting of TRL or verl with ours, or says that there is none. Spelling alone would mislead."""

# Our setting, or what to know, for each of TRL's names and for the ends of verl's keys.
OURS = {
    "run.dir": "output_dir trainer.default_local_dir",
    "run.dir: the same command resumes": "resume_from_checkpoint trainer.resume_mode trainer.resume_from_path",
    "data.seed for the held-out split, and seed for the order": "data_seed",
    "model.name": "model_name_or_path model.path",
    "model.name, which brings its tokenizer": "processing_class",
    "model.adapter": "model.lora_adapter_path",
    "model.revision": "model_revision",
    "model.trust_remote_code": "trust_remote_code",
    "model.dtype": "dtype torch_dtype bf16 model_dtype",
    "model.dtype, model.revision and model.trust_remote_code": "model_init_kwargs",
    "model.quantization=nf4": "load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant quantization_config",
    "model.compile": "torch_compile use_torch_compile",
    "model.fast_path, which is on": "use_liger_kernel use_liger_loss use_liger use_remove_padding use_fused_kernels",
    "model.lora.rank": "lora_r lora_rank lora.r",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "lora_target_modules target_modules exclude_modules",
    "model.lora.*: LoRA is always on": "use_peft peft_config",
    "data.train": "dataset_name dataset_config dataset_train_split train_dataset data.train_files",
    "data.eval": "dataset_test_split eval_dataset data.val_files",
    "data.prompt_column": "data.prompt_key",
    "data.max_prompt_tokens": "max_prompt_length filter_overlong_prompts rollout.prompt_length",
    "data.chat_template_kwargs.NAME": "data.apply_chat_template_kwargs",
    "reward.fn": "reward_funcs custom_reward_function.path custom_reward_function.name",
    "reward.weights": "reward_weights",
    "reward.args.LABEL.NAME": "reward_kwargs",
    "reward=model and reward.model": "reward_model.model.path reward.reward_model reward_processing_classes",
    "reward=code, which brings its own sandbox": "reward.sandbox_fusion",
    "tools": "environment_factory data.tool_config_path multi_turn.function_tool_path multi_turn.tool_config_path",
    "tools or env, either of which turns it on": "multi_turn.enable",
    "env": "multi_turn.interaction_config_path",
    "rollout.max_turns": "max_tool_calling_iterations multi_turn.max_assistant_turns multi_turn.max_user_turns",
    "rollout.max_observation_tokens": "multi_turn.max_tool_response_length",
    "rollout.group_size": "num_generations rollout.n",
    "rollout.prompts, which counts prompts": "generation_batch_size train_batch_size gen_batch_size",
    "rollout.max_new_tokens": "max_completion_length max_response_length rollout.response_length",
    "rollout.temperature": "temperature",
    "rollout.stop and rollout.temperature": "generation_kwargs",
    "train.steps, which counts batches and not updates": "max_steps total_training_steps",
    "train.epochs": "num_train_epochs total_epochs",
    "train.updates, the updates that a batch is split into": "steps_per_generation ppo_mini_batch_size",
    "train.lr": "learning_rate optim.lr",
    "train.schedule": "lr_scheduler_type optim.warmup_style",
    "train.warmup_steps": "warmup_steps lr_warmup_steps",
    "train.warmup_steps, which counts steps and is no share": "warmup_ratio lr_warmup_steps_ratio",
    "train.weight_decay": "weight_decay",
    "train.max_grad_norm": "max_grad_norm grad_clip clip_grad",
    "train.micro_batch_tokens for memory, and rollout.prompts and train.updates for an update's size": (
        "per_device_train_batch_size gradient_accumulation_steps auto_find_batch_size use_dynamic_bsz "
        "ppo_micro_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu "
        "log_prob_micro_batch_size_per_gpu log_prob_max_token_len_per_gpu"
    ),
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "train.fsdp": "fsdp fsdp_config deepspeed actor.strategy",
    "train.save_every": "save_steps save_strategy save_freq",
    "train.keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "eval.every": "eval_steps eval_strategy eval_on_start do_eval test_freq val_before_train",
    "eval.samples": "num_generations_eval val_kwargs.n",
    "eval.temperature": "val_kwargs.temperature val_kwargs.do_sample",
    "eval.top_p. In training it would bias the gradient": "top_p",
    "eval.top_k. In training it would bias the gradient": "top_k",
    "eval.limit": "data.val_max_samples",
    "eval.patience": "early_stopping_patience",
    "algo=, as in algo=dr_grpo": "loss_type adv_estimator policy_loss.loss_mode",
    "algo=gspo": "importance_sampling_level",
    "algo.advantage": "scale_rewards norm_adv_by_std_in_grpo",
    "algo.per_reward": "multi_objective_aggregation",
    "algo.reduction": "loss_agg_mode",
    "algo.clip.low": "epsilon clip_ratio_low",
    "algo.clip.high": "epsilon_high clip_ratio_high",
    "algo.clip.low and algo.clip.high": "clip_ratio cliprange",
    "algo.gate.tau_positive": "sapo_temperature_pos tau_pos",
    "algo.gate.tau_negative": "sapo_temperature_neg tau_neg",
    "algo.entropy": "entropy_coef entropy_coeff",
    "algo.kl.beta": "beta use_kl_loss kl_loss_coef kl_coef",
    "algo.kl.estimator": "kl_loss_type algorithm.kl_penalty",
    "algo.kl.placement": "use_kl_in_reward",
    "algo.kl.refresh_every": "sync_ref_model ref_model_sync_steps",
    "algo.overlong.mask": "mask_truncated_completions",
    "algo.overlong.factor and algo.overlong.start": "overlong_buffer overlong_buffer_cfg",
    "algo.collector=dynamic": "filter_groups.enable filter_groups.metric",
    "algo.rounds.max": "max_num_gen_batches",
    "algo.mismatch.cap": (
        "vllm_importance_sampling_correction vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
        "tis_imp_ratio_cap rollout_is rollout_is_threshold"
    ),
    "algo.gae.gamma": "algorithm.gamma",
    "algo.gae.lam": "algorithm.lam",
    "algo.critic.lr": "critic.optim.lr critic.lr",
    "algo.critic.clip": "cliprange_value",
    "algo.critic.max_grad_norm": "critic.grad_clip",
    "algo.critic.pretrain_steps": "critic_warmup",
    "sampler=vllm, vllm_server or transformers": "use_vllm vllm_mode rollout.name",
    "sampler.vllm.kv_cache_gib, which is planned for you": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "sampler.vllm.sleep": "vllm_enable_sleep_mode free_cache_engine",
    "sampler.vllm.max_num_seqs": "rollout.max_num_seqs",
    "sampler.vllm.enforce_eager": "rollout.enforce_eager",
    "sampler=vllm_server, with that set on the server": "vllm_tensor_parallel_size tensor_model_parallel_size",
    "data.max_prompt_tokens and rollout.max_new_tokens": "vllm_max_model_length max_model_len",
    "sampler.server.urls": "vllm_server_base_url vllm_server_host vllm_server_port",
    "sampler.server.timeout": "vllm_server_timeout",
    "logger=wandb or logger=tensorboard": "report_to trainer.logger",
    "logger.wandb.project": "project project_name",
    "logger.wandb.name": "run_name experiment_name",
    "the run folder, which has every step and every response": (
        "logging_steps logging_strategy logging_dir log_completions rollout_data_dir validation_data_dir"
    ),
    "grpo export --push": "push_to_hub hub_model_id hub_private_repo",
    "--checkpoint best, in grpo eval and grpo export": "load_best_model_at_end metric_for_best_model",
    "grpo eval": "trainer.val_only",
    "--nproc": "n_gpus_per_node",
    "torchrun: see docs/clusters.md": "nnodes",
}
_UNSUPPORTED = """
    num_iterations ppo_epochs lr_scheduler_kwargs optim optim_args adam_beta1 adam_beta2 adam_epsilon
    optim_target_modules average_tokens_across_devices label_smoothing_factor fp16 bf16_full_eval fp16_full_eval tf32
    gradient_checkpointing_kwargs torch_compile_backend torch_compile_mode liger_kernel_config use_cache
    neftune_noise_alpha torch_empty_cache_steps logging_first_step log_on_each_node logging_nan_inf_filter
    include_num_input_tokens_seen log_level log_level_replica disable_tqdm trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_delay per_device_eval_batch_size prediction_loss_only eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model
    save_on_each_node enable_jit_checkpoint hub_token hub_strategy hub_always_push hub_revision greater_is_better
    ignore_data_skip restore_callback_states_from_checkpoint full_determinism use_cpu accelerator_config
    parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
    train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout debug skip_memory_metrics do_train do_predict local_rank
    router_aux_loss_coef disable_dropout cast_lm_head_to_fp32 ds3_gather_for_generation shuffle_dataset
    pad_to_multiple_of min_p repetition_penalty cache_implementation vllm_model_impl vllm_structured_outputs_regex
    vllm_group_port delta vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg ref_model_mixup_alpha
    top_entropy_quantile use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    vllm_importance_sampling_mode vllm_importance_sampling_clip_min
    off_policy_mask_threshold use_bias_correction_kl log_multimodal num_completions_to_print log_unique_prompts
    log_completions_hub_repo use_transformers_continuous_batching transformers_continuous_batching_config
    use_transformers_paged attn_implementation lora_dropout lora.dropout lora_target_parameters lora_modules_to_save
    lora_task_type use_rslora use_dora load_in_8bit bnb_4bit_quant_storage clip_ratio_c
    data.tokenizer data.use_shm data.train_max_samples data.reward_fn_key data.val_batch_size
    data.return_raw_input_ids data.return_raw_chat data.return_full_prompt data.shuffle data.validation_shuffle
    data.filter_overlong_prompts_workers data.truncation data.image_key data.video_key data.image_patch_size
    data.custom_cls data.sampler data.datagen data.return_multi_modal_inputs
    rollout_func callbacks optimizers critic.model.path ref.model.path reward.reward_manager
"""
_VERL_SECTIONS = (
    "actor",
    "actor_rollout_ref",
    "algorithm",
    "critic",
    "custom_reward_function",
    "global_profiler",
    "ray_init",
    "ray_kwargs",
    "reward_model",
    "trainer",
    "transfer_queue",
)
_ANSWERS: dict[str, str | None] = dict.fromkeys(_UNSUPPORTED.split())
_ANSWERS |= {name: ours for ours, names in OURS.items() for name in names.split()}
_NOT_SUPPORTED = "That setting of TRL or verl is not supported. docs/migrating.md says what is."


def is_verls(key: str) -> bool:
    return key.partition(".")[0] in _VERL_SECTIONS


def answer_for(key: str) -> str | None:
    """What to say of a key that is another trainer's, or None if it is not. The longest name in it decides."""
    parts = key.split(".")
    ends = [".".join(parts[start:]) for start in range(len(parts))]
    sections = [".".join(parts[start:end]) for end in range(len(parts) - 1, 0, -1) for start in range(end)]
    name = next((name for name in (*ends, *sections) if name in _ANSWERS), None)
    if name and _ANSWERS[name]:
        return f"That is a setting of TRL or verl. Here, use {_ANSWERS[name]}."
    return _NOT_SUPPORTED if name or is_verls(key) else None
