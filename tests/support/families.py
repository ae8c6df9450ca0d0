"""What tests of every family need to know of one."""


def usual_flags(family):
    """Of a problem that the family serves."""
    dim, v_dim = getattr(family, "head_dims", [(512, 512) if "wide" in family.name else (64, 64)])[0]
    required = family.required_features
    return {
        **{"dim": dim, "v_dim": v_dim, "backward": family.operation == "backward"},
        **{"page": 16 if "paged" in required else None, "latent": "latent" in required},
    }
