<EnclaveConfiguration>
  <StackMaxSize>0x10000</StackMaxSize>
  <HeapMaxSize>0x10000</HeapMaxSize>
  <TCSNum>2</TCSNum>
  <EnableAEXNotify>0</EnableAEXNotify>
</EnclaveConfiguration>
