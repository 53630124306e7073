# A `mmdet::` base is read before `custom_imports`, and on new setuptools only once dab_mm has been
# imported. An import statement would turn this file into a lazy config.
__import__("dab_mm")

custom_imports = dict(imports=["dab_mm"])
