"""Sampling fields that other servers' clients send, that would change the result, and that we lack.

Each stands with the values that change nothing, which front ends send unasked. A field that only tunes one
of these, such as `smoothing_curve`, `dynatemp_exponent` or `negative_prompt`, needs no entry.
"""

from forerun.server.parsing import Refusals

LACKING: Refusals = {
    # Samplers
    "adaptive_target": (-1, -0.01, 0),
    "dynamic_temperature": (False,),
    "dynatemp_max": (0,),
    "dynatemp_min": (0,),
    "dynatemp_mode": (0,),
    "dynatemp_range": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "logits_processors": ([],),
    "min_keep": (0, 1),
    "skew": (0,),
    "smoothing_factor": (0,),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    # Penalties
    "encoder_repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "rep_pen_slope": (1, 0),
    "repetition_decay": (0,),
    # Searches and guidance
    "cfg_scale": (1,),
    "guidance_scale": (1,),
    "length_penalty": (1,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "use_beam_search": (False,),
    # Constraints
    "allowed_token_ids": (),
    "bad_words": ([],),
    "grammar_lazy": (False,),
    "grammar_retain_state": (False,),
    "guided_choice": (),
    "min_length": (0,),
    "min_tokens": (0,),
    "structured_outputs": (),
    # The text and the model
    "add_bos_token": (True,),
    "include_stop_str_in_output": (False,),
    "lora": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "token_healing": (False,),
    "truncate_prompt_tokens": (),
}
