"""NeMo's settings that dprep does not act on: which can be ignored, and which cannot."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from dprep.formats.errors import ConfigError
from dprep.formats.speech.problems import Problems
from dprep.formats.speech.values import Setting

_NO_EFFECT = {
    # They tune streaming, which a plan replaces.
    *("shard_seed", "shuffle_buffer_size", "bucket_buffer_size", "concurrent_bucketing"),
    *("num_cuts_for_bins_estimate", "max_open_streams", "slice_length", "tarred_random_access"),
    *("force_map_dataset", "force_iterable_dataset", "skip_missing_manifest_entries"),
    # They only refine a feature that is refused below, or belong to a source type that is.
    *("noise_snr", "noise_mix_prob", "db_norm", "concatenate_gap_seconds", "rir_path", "rir_prob"),
    *("concatenate_duration_factor", "concatenate_merge_supervisions", "truncate_offset_type"),
    *("cut_into_windows_hop", "keep_excessive_supervisions", "pad_direction", "sampler_fusion"),
    *("sampler_weights", "measure_total_length", "bucketing_2d_strict_mode", "audio_locator_tag"),
    *("token_equivalent_duration", "lowpass_frequencies_interval", "lowpass_prob"),
    *("compression_prob", "compression_level_interval", "compression_codecs", "clipping_prob"),
    *("compression_codec_weights", "compression_enable_for_custom_fields", "clipping_gain_db"),
    *("clipping_normalize", "clipping_oversampling", "clipping_prob_hard"),
    *("concat_sampling_technique", "concat_sampling_temperature", "concat_sampling_scale"),
    *("concat_sampling_probabilities", "concat_sampling_seed", "concat_shuffle"),
    # They are for the model, the dataset, or the loaders that NeMo had before Lhotse.
    *("use_lhotse", "cuda_expandable_segments", "is_tarred", "shuffle_n", "bucketing_strategy"),
    *("tarred_shard_strategy", "shard_manifests", "defer_setup", "use_start_end_token", "labels"),
    *("name", "corpus", "language", "shard_strategy", "parser", "return_sample_id"),
    *("val_loss_idx", "test_loss_idx", "val_dl_idx", "test_dl_idx"),
    *("prefetch_factor", "persistent_workers", "num_spks", "session_len_sec", "soft_label_thres"),
    *("soft_targets", "validation_mode", "window_stride", "subsampling_factor", "seq_eval_mode"),
}

_REASONS: dict[str, dict[str, Any]] = {
    # Each key with the value, besides null, that leaves the data as it is.
    "dprep does no augmentation": {
        **dict.fromkeys(("noise_path", "augmentor", "batch_augmentor"), None),
        **dict.fromkeys(("perturb_speed", "rir_enabled", "lowpass_enabled"), False),
        **dict.fromkeys(("compression_enabled", "clipping_enabled"), False),
    },
    "dprep does not cut, pad or join what a manifest lists": {
        **dict.fromkeys(("truncate_duration", "cut_into_windows_duration"), None),
        **dict.fromkeys(("pad_min_duration", "cut_text_into_windows_tokens"), None),
        **dict.fromkeys(("concatenate_samples", "trim_silence"), False),
    },
    "dprep does not rewrite a manifest's fields": {
        **dict.fromkeys(("normalize_transcripts", "normalize", "metadata_only"), False),
        "extra_fields": None,
    },
    "dprep does not have this filter": {
        **dict.fromkeys(("min_tpt", "min_context_speaker_similarity"), -1),
        **dict.fromkeys(("max_tpt", "max_cer"), math.inf),
        "max_utts": 0,
        "keep": "pass",
    },
    "it belongs to another of NeMo's loaders": {
        **dict.fromkeys(("bucketing_batch_size", "bucketing_weights"), None),
        **dict.fromkeys(("hf_data_cfg", "text_data"), None),
        **dict.fromkeys(("multi_config", "is_concat"), False),
    },
    "it is for a whole section": {
        **dict.fromkeys(("prompt_format", "batch_tokens", "quadratic_factor"), None),
        **dict.fromkeys(("min_tokens", "max_tokens"), None),
        **dict.fromkeys(("drop_last", "use_multimodal_sampling"), False),
        "min_tps": -1,
        "max_tps": math.inf,
        "reweight_temperature": 1,
    },
}
_UNSUPPORTED = {key: (why, off) for why, keys in _REASONS.items() for key, off in keys.items()}


def check_keys(
    entries: Mapping[str, Setting],
    supported: Collection[str],
    ignored: Collection[str],
    problems: Problems,
) -> None:
    """Note each key that is not `supported` and might change the data."""
    for key, node in entries.items():
        if key in supported or key in _NO_EFFECT:
            continue
        with problems.noting():
            if key in _UNSUPPORTED:
                reason, off = _UNSUPPORTED[key]
                if node.is_unfilled or not _is_off(node, off):
                    raise node.error(
                        f"this setting would change the data, and {reason}",
                        "Remove it, and apply its effect to the manifests or in your dataset.",
                    )
            elif key not in ignored and node.is_set:
                meant = get_close_matches(key.lower(), supported, 1, 0.75)
                raise node.error(
                    "dprep does not know this key here, so it cannot honour it"
                    + "".join(f" (did you mean {name!r}?)" for name in meant),
                    f"If only your own code reads it, add `ignore: [{key}]` under `dprep:`.",
                )


def _is_off(node: Setting, off: Any) -> bool:
    if node.is_list or node.is_mapping:
        return not node.value
    if node.value is None or node.value == off:
        return True
    with suppress(ConfigError):  # `${oc.env:...}` gives text, and so does YAML's `inf`
        return bool((node.switch() if off is False else node.real()) == off)
    return False
