# What `--student auto` tries. `gmacs` is at the model's own size. The licences are those of the
# weights' model cards, and ImageNet's terms apply as well.
- {model: mobilenetv3_large_100.ra_in1k, gmacs: 0.22, licence: apache-2.0}
- {model: levit_128s.fb_dist_in1k, gmacs: 0.31, licence: apache-2.0}
- {model: efficientnet_b0.ra_in1k, gmacs: 0.39, licence: apache-2.0}
- {model: vit_tiny_patch16_224.augreg_in21k_ft_in1k, gmacs: 1.25, licence: apache-2.0}
- {model: vit_small_patch16_224.augreg_in21k_ft_in1k, gmacs: 4.6, licence: apache-2.0}
- {model: facebook/dinov2-small, gmacs: 6.1, licence: apache-2.0}
