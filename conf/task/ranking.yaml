defaults: [_base, _self_]

name: ranking
_target_: afnlab.tasks.Ranking
k: 10  # the cut-off of NDCG and of the hit rate
