"""What tests of every family need to know of one."""


def usual_flags(family):
    """Of a problem that the family serves."""
    dim, v_dim = getattr(family, "head_dims", [(512, 512) if "wide" in family.name else (64, 64)])[0]
    latent = "latent" in family.required_features
    page = 64 if latent else 16 if "paged" in family.required_features else None
    return {"dim": dim, "v_dim": v_dim, "page": page, "latent": latent, "backward": family.operation == "backward"}
