defaults: [_base, _self_]

_target_: sqlite_data.SQLiteData
name: shop
database: shop.db
query: SELECT * FROM impressions
label: clicked
