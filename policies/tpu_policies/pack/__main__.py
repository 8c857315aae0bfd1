from tpu_policies import serve

serve()
