"""NeMo's settings that dprep does not act on: which can be ignored, and which cannot."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from dprep.formats.errors import ConfigError, list_choices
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
    *("prefetch_factor", "persistent_workers"),
}

_UNSUPPORTED: dict[str, Any] = {
    # Each with the value, besides null, that leaves the data as it is.
    **dict.fromkeys(("noise_path", "truncate_duration", "cut_into_windows_duration"), None),
    **dict.fromkeys(("pad_min_duration", "prompt_format", "batch_tokens", "max_tokens"), None),
    **dict.fromkeys(("min_tokens", "quadratic_factor", "cut_text_into_windows_tokens"), None),
    **dict.fromkeys(("extra_fields", "augmentor", "bucketing_batch_size"), None),
    **dict.fromkeys(("bucketing_weights", "batch_augmentor", "hf_data_cfg", "text_data"), None),
    **dict.fromkeys(("perturb_speed", "concatenate_samples", "rir_enabled", "drop_last"), False),
    **dict.fromkeys(("multi_config", "use_multimodal_sampling", "metadata_only"), False),
    **dict.fromkeys(("lowpass_enabled", "compression_enabled", "clipping_enabled"), False),
    **dict.fromkeys(("trim_silence", "normalize_transcripts", "normalize", "is_concat"), False),
    **dict.fromkeys(("min_tps", "min_tpt", "min_context_speaker_similarity"), -1),
    **dict.fromkeys(("max_tps", "max_tpt", "max_cer"), math.inf),
    "reweight_temperature": 1,
    "max_utts": 0,
    "keep": "pass",
}
_CURES = {"drop_last": "Remove it: the ranks have equal steps without dropping a batch."}


def check_keys(
    entries: Mapping[str, Setting], supported: Collection[str], ignored: Collection[str]
) -> None:
    """Raise at any key that is not `supported` and might change the data."""
    for key, node in entries.items():
        if key in supported or key in _NO_EFFECT:
            continue
        if key in _UNSUPPORTED:
            if not _is_off(node, _UNSUPPORTED[key]):
                raise node.error(
                    "this setting would change the data, and dprep does not support it",
                    _CURES.get(
                        key, "Remove it, and apply its effect to the manifests or in your dataset."
                    ),
                )
        elif key not in ignored and node.is_set:
            raise node.error(
                "dprep does not know this key here, so it cannot honour it",
                f"The keys are: {list_choices(key, supported)}\n"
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
