// ---- Host: a call ---------------------------------------------------------------------------------------------------
size_t needed_workspace(const tunekit_params* a) {
  Card card;
  if (!a) return read_card(card) ? 0 : most_workspace_bytes(card);
  if (check_shape(a) || !has_queries(*a) || !has_keys(*a) || read_card(card)) return 0;
  Params p = translate(*a);
  divide(p, card.slots());
  return workspace_bytes(p);
}

tunekit_status run(const tunekit_params* params, cudaStream_t stream) {
  if (auto failed = check_shape(params)) return failed;
  const tunekit_params& a = *params;
  if (auto failed = check_features(a)) return failed;
  if (!has_queries(a)) return TUNEKIT_OK;
  if (auto failed = check_tensors(a)) return failed;

  Card card;
  if (auto failed = read_card(card)) return failed;
  if (auto failed = prepare(card)) return failed;
  Params p = translate(a);
  if (!has_keys(a)) return launch(no_keys, 16 * card.sms, 64, 0, false, stream, p);

  divide(p, card.slots());
  if (p.split_tiles) {
    if (!a.workspace || a.workspace_bytes < workspace_bytes(p)) return TUNEKIT_SMALL_WORKSPACE;
    if (!aligned(a.workspace, 256)) return TUNEKIT_MISALIGNED;
    p.workspace = static_cast<float*>(a.workspace);
  }
  if (auto failed = launch_attention(a, p, card, stream)) return failed;
  return p.split_tiles ? launch_merge(p, stream) : TUNEKIT_OK;
}
