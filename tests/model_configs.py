"""What the config.json of a published model holds, for tests and benchmarks."""

LLAMA_3_8B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rope_theta=5e5,
    rms_norm_eps=1e-5,
)
QWEN3_32B = dict(
    model_type="qwen3",
    vocab_size=151936,
    hidden_size=5120,
    intermediate_size=25600,
    num_hidden_layers=64,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    rope_theta=1e6,
)
QWEN3_4B = QWEN3_32B | dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36)
QWEN3_4B |= dict(num_attention_heads=32, tie_word_embeddings=True)
QWEN3_30B_A3B = dict(
    model_type="qwen3_moe",
    num_hidden_layers=48,
    head_dim=128,
    norm_topk_prob=True,
    max_position_embeddings=40960,
    rope_theta=1e6,
)
QWEN3_5_9B = dict(model_type="qwen3_5_text")  # transformers' defaults are this model's
GEMMA4_12B = dict(
    model_type="gemma4_unified_text",
    hidden_size=3840,
    intermediate_size=15360,
    num_hidden_layers=48,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    final_logit_softcapping=30.0,
)
